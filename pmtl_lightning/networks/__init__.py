"""Plain `nn.Module`s and the maths around them. Nothing here reads a table or trains."""
