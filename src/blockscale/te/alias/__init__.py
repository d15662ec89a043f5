"""Makes `import transformer_engine` give blockscale, in the processes that ask for it."""
