"""What both routes know of graphs: the kinds of norm, what may follow one, and the reports."""
