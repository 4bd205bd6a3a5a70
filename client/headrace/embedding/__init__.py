"""Running a broker from Python, always as a child process."""
