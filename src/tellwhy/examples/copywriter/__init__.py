"""Draft advertising copy, and grade it until it ships. Copy this folder to make it your own."""

from pathlib import Path

from tellwhy import Workflow

agent = Workflow.load(Path(__file__).with_name("workflow.yaml"))
