"""Durable jobs: rows and their results in JetStream's files. docs/jobs.md says how the pieces fit."""
