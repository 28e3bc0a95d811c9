"""Validated, immutable descriptions of jobs and services, and the reader of job files."""
