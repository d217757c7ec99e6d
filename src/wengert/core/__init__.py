"""What every layer shares: dtypes, shapes, values and levels, ops, trees and devices."""
