"""What the tests share: real servers, model repositories, and calls through the stock clients."""
