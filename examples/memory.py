"""A fact is kept, corrected and forgotten. With no embedder, nothing is downloaded.

It prints:
['My address is 12 Elm Road.']
['My address is now 4 Mill Lane.']
[]
"""

from tellwhy import Agent, Memory
from tellwhy.testing import ScriptedModel

memory = Memory(embedder=None)
agent = Agent(model=ScriptedModel(["Noted."]), memory=memory)

for message in (
    "My address is 12 Elm Road.",
    "My address is now 4 Mill Lane.",
    "Please forget my address.",
):
    agent.run(message, user={"id": "u1"})
    print([entry.text for entry in memory.entries("u1")])
