"""Problems, candidates, input generation, and a reader for each outside format."""
