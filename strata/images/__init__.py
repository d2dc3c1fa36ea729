"""Image files, and how each family of models cuts one into the tiles that its vision tower reads."""
