"""Language models and Whisper, beside optimum, llama.cpp and faster-whisper."""
