"""The one vocabulary: requests, events, results, questions, files and ids. No I/O."""
