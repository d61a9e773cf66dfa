"""Times the candidates for a problem, and stores the winners in the tables that dispatch reads."""
