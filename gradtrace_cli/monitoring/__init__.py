"""Follows a whole run by its optimizer steps. It builds no trace, so the program keeps its speed."""
