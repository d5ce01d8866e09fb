"""Jobs on a host: taking them in, driving those that it owns, following any, and the work in between.

A job's life is in `runner.py`, and the moves that it may make are in `model/jobs.py`.
"""
