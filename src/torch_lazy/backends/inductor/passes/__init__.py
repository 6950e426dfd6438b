"""What is changed in a graph, and in the decompositions, before Inductor sees it."""
