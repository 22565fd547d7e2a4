"""A campaign as one HTML file that works offline. It loads without torch."""
