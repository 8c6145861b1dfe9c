"""`replay --probe`: tries on each recorded approval what only the modern era makes possible."""
