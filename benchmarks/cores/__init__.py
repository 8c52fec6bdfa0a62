"""How much could each CPU kernel gain from more cores than this machine has? All figures are simulated."""
