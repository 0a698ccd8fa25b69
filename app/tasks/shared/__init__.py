"""What several tasks use. Every other module or package beside this one is a task."""
