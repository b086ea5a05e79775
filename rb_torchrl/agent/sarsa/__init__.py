"""The paper's learner, which trains a population of independent runs at once."""
