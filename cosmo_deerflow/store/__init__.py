"""The job store, which holds all our SQL: its schema, its statements, and a thin driver for each database."""
