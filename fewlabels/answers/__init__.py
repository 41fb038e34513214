"""From a trained model to what a person needs: confidence, novelty, files, the page and the export."""
