"""Problems, candidates, recipes and input generation."""
