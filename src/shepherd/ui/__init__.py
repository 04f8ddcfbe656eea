"""The local web page. `server` admits requests, `api` answers, and `static/` is the page as it is served."""
