namespace Draftline.Client;

/// <summary>The server's ladder: the more of the recent depth was accepted, the deeper to draft.</summary>
internal sealed class LookaheadLadder(int firstDepth)
{
    private const int WindowTrees = 32;

    private readonly Queue<(int Offered, int Accepted)> _window = new();

    public int Depth { get; private set; } = firstDepth;

    /// <summary>Takes in a tree by its depth, so that branches do not lower the acceptance.</summary>
    public void Record(int offered, int accepted)
    {
        if (_window.Count == WindowTrees)
        {
            _window.Dequeue();
        }

        _window.Enqueue((offered, accepted));
        var acceptance = (double)_window.Sum(tree => tree.Accepted) / _window.Sum(tree => tree.Offered);
        Depth = acceptance switch
        {
            > 0.85 => 5,
            > 0.70 => 4,
            > 0.50 => 3,
            _ => 2,
        };
    }
}
