"""The HTML report: one file, which holds its data, styles and scripts."""
