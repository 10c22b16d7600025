"""Work on a Ray cluster. Workers keep nothing: all that they make comes back to the driver."""
