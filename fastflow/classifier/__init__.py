"""The user's classifier: its features, preprocessing, class names and recipe."""
