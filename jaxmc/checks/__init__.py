"""What any posterior draws say about their model: its evidence, and how well it predicts."""
