"""What puts a result in the place of the user's code. Exported packages carry this folder, so it needs only torch."""
