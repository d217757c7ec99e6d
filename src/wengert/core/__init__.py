"""The definitions that all other packages build on: dtypes, shapes, values and levels, ops, trees and devices."""
