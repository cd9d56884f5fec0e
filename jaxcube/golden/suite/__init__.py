"""Many cases at once: lists of them, runs of a kernel over them, and the summary of both."""
