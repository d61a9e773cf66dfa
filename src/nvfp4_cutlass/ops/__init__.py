"""The operators: their operands, checks, folding into a Call, and gradients."""
