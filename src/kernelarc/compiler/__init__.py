"""From a reference to the source of its plans. It knows no guard, store or campaign."""
