"""What readers of arrays and tables share: files of many samples, which are decoded a block at a time."""
