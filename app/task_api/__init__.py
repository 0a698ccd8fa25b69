"""What a task is written against: its base class, the Hub's route, and scores."""
