site_name: tellwhy
site_description: Explain, govern and audit what LLM agents do.
strict: true
theme:
  name: material
  font: false  # which would be loaded from another host
  features: [navigation.sections, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true}}]
validation: {anchors: warn, omitted_files: warn}
nav:
  - index.md
  - Learn: [tutorial.md, tutorial.zh.md, support-chat.md, applications.md]
  - Build:
      [agents.md, models.md, local-model.md, conversations.md, memory.md, workflows.md, teams.md, mcp.md]
  - Govern: [policy.md, approvals.md, injection.md, crashes.md, privacy.md]
  - Govern other frameworks: [gate.md, langchain.md, openai-agents.md, pydantic-ai.md, gateway.md, import.md]
  - Find out why:
      [explanations.md, debugging.md, findings.md, cause.md, confidence.md, reflection.md, outliers.md]
  - Test: [replay.md, eval.md]
  - Operate: [viewer.md, monitoring.md, deployment.md, language.md, troubleshooting.md]
  - Reference:
      [python.md, commands.md, environment.md, journal.md, limits.md, glossary.md, benchmarks.md, architecture.md]
