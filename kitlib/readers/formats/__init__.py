"""A module for each format that packs many pictures or masks together."""
