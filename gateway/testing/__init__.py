"""The pytest plugin. docs/migration.md describes it."""
