"""Reports: from the files of runs and studies to one page. Nothing here imports torch."""
