"""The array functions that are exported from the top level of `wengert`, with the Array API's names."""
