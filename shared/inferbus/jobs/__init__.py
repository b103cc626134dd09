"""Durable jobs: rows and their results in JetStream's files. docs/batch.md says how the pieces fit."""
