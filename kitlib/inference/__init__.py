"""From trained runs to a submission: predicting, blending, comparing, and choosing the best."""
