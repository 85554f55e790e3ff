"""The pages that Vendimia serves."""
