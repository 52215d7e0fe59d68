"""What a family of models is written against."""
