"""The stages that convert, move and add up rows."""
