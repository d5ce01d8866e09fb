"""What is in DeerFlow: its users, our conversations and keys as its threads, their runs, files and memory."""
