"""The primitives, one file a family. They work on values, and take operands that already share a dtype."""
