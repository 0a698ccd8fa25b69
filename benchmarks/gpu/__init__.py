"""What a GPU does with no server around it, and how much of that ortserve delivers."""
