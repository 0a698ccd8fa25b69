def backwards(data):
    return data[::-1]
