"""The files that users give the commands, and those that the commands write."""
