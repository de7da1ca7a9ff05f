"""COCO-style detection data."""
