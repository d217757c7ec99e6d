"""The mutable side: cells that hold values, views, `.grad` and tapes."""
