"""Exchange with other array frameworks."""
